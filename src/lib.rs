mod apps; mod cloud; mod files; mod home; mod host; mod lifecycle; mod pm2; mod protocol; mod scaling; mod settings; mod tasks; mod text; mod time;
